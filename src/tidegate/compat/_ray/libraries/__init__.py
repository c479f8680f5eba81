"""Runs the installed Ray's own libraries on the embedded engine.

Until a name is needed that the tables lack, `ray` is made from those alone. Then `loading`
imports the real package, and puts our object in the place of each of Core's, so that the libraries,
which load later, bind ours. All that we know of Ray's private names is in this folder.
"""
