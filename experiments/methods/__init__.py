"""The paper's variants and ours, one module for each family. `catalog` names them."""
