"""BNNLR (Maroñas, Paredes and Ramos 2020): a Bayesian network on a classifier's logits."""
