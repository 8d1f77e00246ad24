"""Changes to images and texts, shared by the attacks and the Hypothesis strategies."""
