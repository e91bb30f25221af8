"""The real parts that tests run against. `docs/testing.md` is the manual."""
