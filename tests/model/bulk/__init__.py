"""A second, smaller model, of bulk jobs and `keep`. Its modules are named as the first one's are.

A program declares one bulk job. An operator enqueues its items directly, under dedupe keys, as a
workflow's children and as a batch's members, and changes them before and during their calls.
"""
