"""Tables 2 to 8 of the Co-Attack paper, for those who have the weights and the data. docs/paper.md has the command."""
