"""Formats that hold one plain array, after a short header or beside it."""
