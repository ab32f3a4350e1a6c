"""Pages: who holds them (integers only), the tensors behind them, and the manager over both."""
