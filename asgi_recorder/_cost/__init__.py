"""What an exchange used and cost, counted once. No I/O."""
