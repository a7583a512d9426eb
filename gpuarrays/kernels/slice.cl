// Goes before a kernel that is launched in slices, and shows it the whole launch.
//
// A global offset puts get_global_id right, but none of these. GA_SIZE_X, GA_SIZE_Y and GA_SIZE_Z
// are the whole launch's sizes.

size_t ga_global_size(uint d) {
  return d == 0 ? GA_SIZE_X : d == 1 ? GA_SIZE_Y : d == 2 ? GA_SIZE_Z : 1;
}

size_t ga_num_groups(uint d) { return ga_global_size(d) / get_local_size(d); }

size_t ga_group_id(uint d) { return get_global_id(d) / get_local_size(d); }

size_t ga_global_offset(uint d) { return 0; }

size_t ga_global_linear_id(void) {
  return (get_global_id(2) * GA_SIZE_Y + get_global_id(1)) * GA_SIZE_X + get_global_id(0);
}

#define get_global_size ga_global_size
#define get_num_groups ga_num_groups
#define get_group_id ga_group_id
#define get_global_offset ga_global_offset
#define get_global_linear_id ga_global_linear_id
