"""Which policy acts when, and repeating its structural edits."""
