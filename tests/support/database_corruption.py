"""Ways to corrupt a station's database."""

import msgpack

DATABASE_LOSSES = {
    "overwritten": lambda path: path.write_bytes(b"\xff" * 9000),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
}


def edit_record(state, name, edit_fields):
    """Modify the stored keys of the record `name`, bypassing validation."""
    fields = msgpack.unpackb(state.database.get_packed_record(name))
    edit_fields(fields)
    state.database.put_record(name, fields)
