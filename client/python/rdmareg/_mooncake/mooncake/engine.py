from rdmareg.mooncake import TransferEngine, TransferNotify, TransferOpcode

Read, Write = TransferOpcode.Read, TransferOpcode.Write

__all__ = ["Read", "TransferEngine", "TransferNotify", "TransferOpcode", "Write"]
