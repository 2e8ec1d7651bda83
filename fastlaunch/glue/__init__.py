"""Everything that knows Triton's internals. Importing these modules changes nothing in Triton."""
