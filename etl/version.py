"""The release number."""

VERSION = "0.3.0"

# The meaning of values in rules and encoders. It rises when a release stores another value for the same input. A fitted
# state records its revision, so that `transform` gives what its dataset holds. Releases up to 0.2.0 are revision 1.
REVISION = 2
