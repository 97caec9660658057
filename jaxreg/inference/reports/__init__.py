"""Summaries and tables, as text and markup."""
