"""The only code that names, reads or writes pseudodiff's slots in an AnnData object."""
