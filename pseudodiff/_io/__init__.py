"""File input and output: readers and writers of data sets."""
