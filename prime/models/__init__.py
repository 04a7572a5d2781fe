"""Hosted, served and embedded models behind one streaming interface."""
