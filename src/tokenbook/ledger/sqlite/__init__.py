"""The ledger in one SQLite file, with the rollups and the column cache that keep it quick."""
