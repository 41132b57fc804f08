"""Models in Keras's functional style: a builder, the graph that it makes, and the layers that go with them."""
