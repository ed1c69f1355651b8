"""The terms that every other part of the package uses. It imports none of them."""
