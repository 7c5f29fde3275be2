"""Every question about the records. Routes, commands and `Recorder` all ask it here."""
