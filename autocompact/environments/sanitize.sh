# shellcheck shell=bash disable=SC1090,SC1091,SC2154
# Sanitizes an environment before any agent works in it. sanitize.py says what that means, and sets
# `exports` and `witness_hook`.
cd /testbed || exit
command -v git >/dev/null || { echo "git is not installed in it" && exit 1; }
mkdir -p /.baseline

# Activation takes conda half a second, so its result is stored for every command to start from.
(
  for conda in /opt/miniconda3 /opt/conda ""; do
    [ ! -d "$conda/envs/testbed" ] || break
  done
  if [ -n "$conda" ]; then
    source "$conda/bin/activate" && conda activate testbed || exit
  elif [ -f ~/.bashrc ]; then
    source ~/.bashrc
  fi
  eval "$exports"
  export -n PWD OLDPWD SHLVL _
  export -p >/.baseline/activate
) || exit

set -e
if [ -n "$witness_hook" ]; then
  while IFS= read -rd '' folder; do
    printf %s "$witness_hook" >"$folder/autocompact-witness.pth"
  done < <(find / \( -path /proc -o -path /sys -o -name pkgs \) -prune -o \
    -type d \( -name site-packages -o -name dist-packages \) -prune -writable -print0)
fi

export HOME=/.baseline GIT_CONFIG_NOSYSTEM=1 GIT_DIR=/testbed/.git GIT_NO_REPLACE_OBJECTS=1
if [ ! -d .git ] || ! git rev-parse --quiet --verify HEAD >/dev/null; then
  rm -rf .git
  env -u GIT_DIR git init --quiet --template=
  git symbolic-ref HEAD refs/heads/main
  git add --all --force
  git -c gc.auto=0 -c user.name=autocompact -c user.email=autocompact@localhost \
    commit --quiet --allow-empty --message "The task's start"
fi

# The later history holds the fix, so keep only the checked-out commit, its past and their tags.
forget_the_future() (
  export GIT_DIR=$1 GIT_WORK_TREE=/testbed
  git rev-parse --quiet --verify HEAD >/dev/null 2>&1 || exit 0
  cd "$1"
  rm -rf logs worktrees lost-found rr-cache refs/remotes ./*_HEAD ./*MSG info/refs \
    objects/{info/commit-graph*,info/packs,pack/*.keep,pack/multi-pack-index*}
  comm -23 <(git for-each-ref --format='%(refname)' | sort) <(
    {
      git symbolic-ref --quiet HEAD || true
      git for-each-ref --merged HEAD --format='%(refname)' refs/tags
    } | sort
  ) | sed 's/^/delete /' | git -c core.logAllRefUpdates=false update-ref --no-deref --stdin
  for remote in $(git remote); do
    git config --remove-section "remote.$remote"
  done
  stored=$(git cat-file --batch-all-objects --batch-check | wc -l)
  if [ "$stored" != "$(git rev-list --objects --all --indexed-objects | wc -l)" ]; then
    git repack -a -d -q
    git prune --expire=now
    rm -f objects/info/alternates
  fi
)
# Submodules and nested clones have histories of their own.
while IFS= read -rd '' head; do
  if [ -d "${head%/HEAD}/objects" ]; then
    forget_the_future "${head%/HEAD}"
  fi
done < <(find /testbed -type f -name HEAD -path '*/.git/*' -print0)
git ls-files -z | LC_ALL=C sort -z >/.baseline/tracked
