"""The network wrapper with its data scaling, and model builders, storage and export."""
