"""The parameters of a net, and the model that is built from them."""
