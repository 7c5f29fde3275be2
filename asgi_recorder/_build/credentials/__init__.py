"""The secrets that a request carried: where they are found, and how they are kept out of its record."""
