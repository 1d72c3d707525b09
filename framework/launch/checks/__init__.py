"""What is refused before any rank starts."""
