"""Everything that knows Triton's internals. Importing these modules changes nothing in Triton."""

# Under `fastlaunch run`, importing Triton calls install(), which must not find one of these modules half imported.
import triton  # noqa: F401
