"""This package puts hosted, served and embedded models behind one streaming interface."""
