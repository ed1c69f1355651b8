"""Drives checkers and workers: case, call, judge, triage, shrink, confirm, record. It knows no operation or format."""
