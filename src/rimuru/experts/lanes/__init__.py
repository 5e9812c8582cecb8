"""The ways in which an expert that is not resident gets computed."""
