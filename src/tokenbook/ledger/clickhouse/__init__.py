"""The ledger in ClickHouse, shared by any number of machines with no lock between them."""
