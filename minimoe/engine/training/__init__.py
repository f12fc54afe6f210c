"""What a training loop needs of an engine: new weights, the card's memory, and each token's experts."""
