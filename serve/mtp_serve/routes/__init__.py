"""A module for each route that generates. `answers` has what they share."""
