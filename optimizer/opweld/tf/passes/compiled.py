from opweld.tf.model import Model

uncompiled_graphs = Model.uncompiled_graphs
