"""Judging the output of other engines. docs/oracle.md gives the method."""
