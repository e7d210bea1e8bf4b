"""A learned simulator writes every time step into an SQLite database that lives in memory.

After: https://github.com/underworldcode/underworld2/issues/46
Verdict: leak
Names: native | sqlite
"""

import sqlite3

import torch
from torch import nn

db = sqlite3.connect(":memory:")
db.execute("create table fields (t integer primary key, data blob)")

stepper = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.Tanh(), nn.Conv2d(16, 3, 3, padding=1))
torch.set_grad_enabled(False)
u = torch.randn(1, 3, 256, 256)
for t in range(520):
    for _ in range(2):
        u = 0.99 * u + 0.01 * stepper(u)
    with db:
        db.execute("insert into fields values (?, ?)", (t, u.numpy().tobytes()))

print(db.execute("select count(*) from fields").fetchone())
