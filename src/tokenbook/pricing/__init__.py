"""Usage to charges, and the price book behind them."""
