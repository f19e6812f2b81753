"""Transactions, the ledger and agreement between ranks. Private, and free of CUDA."""
