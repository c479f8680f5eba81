"""Runs the installed Ray's own libraries on the embedded engine.

Until one is imported, `ray` is made from tables and the real one is not touched. Then `loading`
imports the real package, and puts our object in the place of each of Core's, so that the libraries,
which load later, bind ours. All that we know of Ray's private names is in this folder.
"""
