"""Describes a tree, so that two can be compared. As a script, it describes the tree it runs in."""

import hashlib
import json
import os
import stat

# What a sandbox has whatever its image holds.
PROVIDED = {"dev", "proc", "sys", ".dockerenv"}
PROVIDED |= {"etc/hostname", "etc/hosts", "etc/mtab", "etc/resolv.conf"}


def listing(root):
    """Owners count from that of the root, so a sandbox's tree can be read from the host too."""
    found, first_names, shift = {}, {}, os.stat(root).st_uid

    def visit(folder):
        for name in sorted(os.listdir(os.path.join(root, folder))):
            path = os.path.join(folder, name)
            if path in PROVIDED:
                continue
            whole = os.path.join(root, path)
            status = os.lstat(whole)
            names = os.listxattr(whole, follow_symlinks=False)
            facts = found[path] = {
                "mode": stat.filemode(status.st_mode),
                "owner": [status.st_uid - shift, status.st_gid - shift],
                "xattrs": {n: os.getxattr(whole, n).hex() for n in names if n.startswith("user.")},
            }
            if stat.S_ISDIR(status.st_mode):
                visit(path)
            elif stat.S_ISLNK(status.st_mode):
                facts["target"] = os.readlink(whole)
            elif stat.S_ISREG(status.st_mode):
                with open(whole, "rb") as file:
                    facts["content"] = hashlib.sha256(file.read()).hexdigest()
                facts["mtime"] = int(status.st_mtime)
                facts["first name"] = first_names.setdefault(status.st_ino, path)

    visit("")
    return found


if __name__ == "__main__":
    print(json.dumps(listing("/")))
