"""Other libraries' formats, each in its own file."""
