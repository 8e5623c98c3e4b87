from support.torch_devices import place

__all__ = ["place"]
