"""The end-to-end tests. docs/development.md says how they run."""
