"""Keep git's history safe from cells: back it up, notice a loss, and bring it back."""
