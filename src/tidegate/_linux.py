"""What training uses of `_os`."""

from tidegate._os.meminfo import anonymous_bytes as anonymous_bytes
from tidegate._os.meminfo import machine_available_bytes as machine_available_bytes
from tidegate._os.pages import keep_heap_lean as keep_heap_lean
from tidegate._os.pages import release_free_heap as release_free_heap
from tidegate._os.processes import die_with_parent as die_with_parent
from tidegate._os.processes import set_process_name as set_process_name
