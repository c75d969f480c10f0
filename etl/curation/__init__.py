"""Curation: quality filters, decontamination, and the signatures by which duplicates are found."""
