/* An LD_PRELOAD shim that records in $SYNCED_COPY what would survive a power loss: each file of $SYNCED_DIRECTORY
 * as of its last fsync, and the directory's entries as of the directory's last fsync.
 * With $DIE_AT_SYNC=n, the process is killed at the start of its nth fsync in that directory. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int sync_count;

/* Inode numbers are reused, so a file is also identified by its birth time. */
static int format_file_id(int fd, const char *name, char *id) {
    struct statx s;
    if (statx(fd, name, AT_EMPTY_PATH, STATX_BASIC_STATS | STATX_BTIME, &s) || !S_ISREG(s.stx_mode)) return 0;
    return sprintf(id, "%llu-%lld.%09u", s.stx_ino, s.stx_btime.tv_sec, s.stx_btime.tv_nsec);
}

int fsync(int fd) {
    const char *directory = getenv("SYNCED_DIRECTORY"), *copy = getenv("SYNCED_COPY"), *kill_at = getenv("DIE_AT_SYNC");
    char link[64], path[PATH_MAX] = "", temporary[PATH_MAX], target[PATH_MAX], id[96], block[65536];
    sprintf(link, "/proc/self/fd/%d", fd);
    if (!directory || readlink(link, path, sizeof path - 1) < 0 || strncmp(path, directory, strlen(directory))) return 0;
    pthread_mutex_lock(&lock);
    if (kill_at && ++sync_count == atoi(kill_at)) kill(getpid(), SIGKILL);
    sprintf(temporary, "%s/temporary", copy);
    FILE *out = fopen(temporary, "w");
    if (format_file_id(fd, "", id)) {
        /* Closing a second descriptor would drop SQLite's locks, so one is opened only for write-only files. */
        int source = (fcntl(fd, F_GETFL) & O_ACCMODE) == O_WRONLY ? open(link, O_RDONLY) : fd;
        ssize_t length;
        for (off_t at = 0; (length = pread(source, block, sizeof block, at)) > 0; at += length) fwrite(block, 1, length, out);
        if (source != fd) close(source);
        sprintf(target, "%s/%s", copy, id);
    } else {
        DIR *names = opendir(path);
        for (struct dirent *entry; (entry = readdir(names));)
            if (format_file_id(dirfd(names), entry->d_name, id)) fprintf(out, "%s %s\n", id, entry->d_name);
        closedir(names);
        sprintf(target, "%s/%s", copy, strcmp(path, directory) ? "ignored" : "names");
    }
    fclose(out);
    rename(temporary, target);
    pthread_mutex_unlock(&lock);
    return 0;
}

int fdatasync(int fd) { return fsync(fd); }
