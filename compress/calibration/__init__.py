"""Running a model over data block by block, and gathering the statistics that a method asks for."""
