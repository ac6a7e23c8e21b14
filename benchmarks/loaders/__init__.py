"""`make loaders-check`: deploy/ folders of real models, loaded by the libraries that users load them with."""
