"""What DSW and TSD share: stabilised weights, and an outcome model that is fitted under them."""
