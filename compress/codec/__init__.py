"""The image codec: a picture as the entropy-coded weights of a SIREN, in a `.siren` file."""
