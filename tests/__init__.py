"""The tests, in folders that mirror the package. Those of its top-level modules are here."""
