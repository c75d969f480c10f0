"""The feature types that give values ids."""
