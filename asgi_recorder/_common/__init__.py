"""What the recorder and the engine share. The engine imports no other private module of the recorder."""
